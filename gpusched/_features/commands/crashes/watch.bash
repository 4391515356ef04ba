# Each bash of a command reads this file first, through BASH_ENV. It notes the commands that fail,
# in the form that records.py reads. It changes no exit status, and no path that a script takes.

_gpusched_note() {
    local status=$1
    shift
    printf '\036bash %s\0%s\0%s\0%s\0%s\0%s\0' "$$" "$_gpusched_folder" "${BASH_SOURCE[2]-}" \
        "${BASH_EXECUTION_STRING-}" "$status" "$(printf '%s\037' "$@")" >> "$GPUSCHED_FAILURES"
}

# Before each command. The last argument is there only to keep the value of $_.
_gpusched_look() {
    [[ ${FUNCNAME[1]-} != _gpusched_* ]] || return 0
    local count=$(($# - 1)) IFS=' '
    local statuses="${*:1:count}"
    if [[ $statuses != "$_gpusched_seen" && $count -gt 1 && $statuses == *[1-9]* ]]; then
        _gpusched_note "$statuses" "${_gpusched_recent[@]: -count}" || :
    fi
    _gpusched_seen=$statuses
    _gpusched_recent=("${_gpusched_recent[@]:1}" "$BASH_COMMAND")
    _gpusched_started[${!:-0}]=$BASHPID
    # With this trap a subshell would not give way to its last program, and `kill $!` would miss it.
    ((BASH_SUBSHELL == 0)) || trap - ERR
    # With -T, the script's own RETURN trap would also run for each function that it calls.
    [[ $BASH_COMMAND != trap*RETURN* ]] || set +T
}

_gpusched_failed() {
    [[ $# -gt 3 ]] || _gpusched_note "$1" "$BASH_COMMAND" || :
}

# A shell that fails hides nothing: whoever started it sees its status.
_gpusched_exit() {
    [[ $1 == 0 ]] || printf '\036failed %s\0' "$$" >> "$GPUSCHED_FAILURES" || :
}

_gpusched_is_worth_watching() {
    case ${BASH_EXECUTION_STRING-;} in *[\|\;$'\n']*) ;; *) return 1 ;; esac
    case $0 in *.sh | *.bash | */bash | "$PWD"/*) ;; */bin/* | */libexec/* | */shims/*) return 1 ;; esac
    [[ -w ${GPUSCHED_FAILURES-} && ${BASH_VERSINFO[0]} -ge 4 ]]
}

if [[ -r ${GPUSCHED_USERS_BASH_ENV-} ]]; then . "$GPUSCHED_USERS_BASH_ENV"; fi
{
    if _gpusched_is_worth_watching; then
        _gpusched_folder=$PWD _gpusched_seen='' _gpusched_started=()
        _gpusched_recent=('' '' '' '' '' '' '' '')
        set -ET
        trap '{ : "$_"; } 2> /dev/null' RETURN # so that a function's last pipeline is looked at
        trap '{ _gpusched_exit $?; } 2> /dev/null' EXIT
        trap '{ _gpusched_failed $? "${PIPESTATUS[@]}" "$_"; } 2> /dev/null' ERR
        trap '{ _gpusched_look "${PIPESTATUS[@]}" "$_"; } 2> /dev/null' DEBUG
    fi
} 2> /dev/null
