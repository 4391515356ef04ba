# A job's shell reads this file first. It makes the job last as long as its work in the background,
# and fail if that fails. The job sets _gpusched_python, _gpusched_stopped and _gpusched_waits_for_all.

_gpusched_done=' 0 '

# Returns the status of the last job that has failed.
_gpusched_wait() {
    local pid status worst=0 list IFS=$' \n'
    [[ -n ${!-} ]] || return 0
    # In $(...), bash would not list the jobs that have ended.
    list=$(mktemp) && jobs -p >| "$list" && list=$(cat "$list" && rm "$list") || return
    # Nor does it list one that a signal has ended. crashes/watch.bash has noted its pid.
    for pid in $list - "${!_gpusched_started[@]}"; do
        if [[ $pid == - ]]; then list=; continue; fi
        [[ $_gpusched_done == *" $pid "* ]] && continue
        [[ -z $list && ( -e /proc/$pid || ${_gpusched_started[pid]} != "$BASHPID" ) ]] && continue
        _gpusched_done+="$pid "
        builtin wait "$pid" 2> /dev/null && status=0 || status=$?
        [[ -z $list && $status -le 128 ]] && continue
        [[ " 0 141 $_gpusched_stopped " == *" $status "* ]] || worst=$status
    done
    _gpusched_worst=$((worst ? worst : _gpusched_worst))
    return "$worst"
}

_gpusched_end_companions() {
    local pid IFS=' '
    [[ -z $_gpusched_waits_for_all && -n $(jobs -rp) ]] || return 0
    for pid in $(LC_ALL=C jobs -rl | "$_gpusched_python" -IS "${BASH_SOURCE[0]%/*/*}/companions.py"); do
        # Each process of a pipeline would report the signal that ends its first.
        _gpusched_done+="${pid//,/ } "
        kill "${pid%%,*}" 2> /dev/null || :
    done
}

_gpusched_end() {
    trap - DEBUG ERR RETURN
    set +eux
    [[ $1 == 0 ]] || exit "$1"
    _gpusched_end_companions
    _gpusched_wait
    ((_gpusched_worst == 0)) || echo "Work in the background exited with status $_gpusched_worst." >&2
    exit "$_gpusched_worst"
}

wait() {
    local status
    if (($# == 0)); then _gpusched_wait; return; fi
    builtin wait "$@" && status=0 || status=$?
    [[ " 0 127 141 $_gpusched_stopped " == *" $status "* ]] || _gpusched_worst=$status
    return "$status"
}

disown() { :; }

_gpusched_worst=0
