"""Secrets that are typed in a command, and run folders in a git tree."""

import json
import shutil
import subprocess

import pytest
from lab import wait_for

from gpusched._model.text import Secrets

KEY = "a1b2c3d4e5f6g7h8"
PRINTS_AND_RECORDS = """
    print(sys.argv)

    def objective(trial):
        print(sys.argv)
        trial.set_user_attr("argv", sys.argv)
        Path(f"argv-{trial.number}").write_text(json.dumps(sys.argv[1:]))
        assert trial.number, sys.argv
        return 0
"""


def files_with(secret, folder):
    """The mode of each file that holds it."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {p.name: p.stat().st_mode & 0o777 for p in files if secret.encode() in p.read_bytes()}


@pytest.mark.parametrize(
    ("words", "secret"),
    [
        (["--api-key", KEY], KEY),
        ([f"--hf_token={KEY}"], KEY),
        (["--password", "two words"], "two words"),
        (["--password", "xyz"], "xyz"),
        (["+db.password=xyz"], "xyz"),
        ([f"export WANDB_API_KEY='{KEY}'"], KEY),
        ([f"cd x && HF_TOKEN={KEY} fit; HF_TOKEN={KEY}9 fit"], KEY),
        ([f"fit --token \\\n  {KEY}"], KEY),
        ([f'curl -H "Authorization: Bearer {KEY}"'], KEY),
        (["--config", json.dumps({"db": {"password": KEY}})], KEY),
        ([f"wandb login --relogin {KEY}"], KEY),
        ([f"AWS_SECRET_ACCESS_KEY=/{KEY}/x fit"], KEY),
        (["--db-pass", "hunter2"], "hunter2"),
        (["--password", f"$x{KEY}"], KEY),
        (["--password", f"[x{KEY}"], KEY),
        (["--hub", f"hf_{KEY}{KEY}"], KEY),
        ([f"GH_PAT=ghp_{KEY}{KEY} fit"], KEY),
        ([f"git clone https://{KEY}@example.com/a"], KEY),
        ([f"curl -s -u me:{KEY} example.com"], KEY),
        ([f"https://example.com/a?X-Amz-Signature={KEY}&b=1"], KEY),
        ([f"export HOOK=https://hooks.slack.com/services/T0/B0/{KEY}"], KEY),
    ],
)
def test_a_typed_secret_is_hidden_and_can_be_restored(words, secret):
    secrets = Secrets({"HF_TOKEN": "the-environments-own"})
    secrets.add_command(words)
    hidden = secrets.hide_in_data(words)
    assert secret not in str(hidden)
    later = Secrets({})
    later.add_typed(secrets.typed)
    assert list(map(later.restore, hidden)) == words


def test_settings_that_are_named_like_secrets_stay():
    words = "--key-dim 12345678x --max-token 100000000 --metric-key val_loss --pad-token <|pad|>"
    words += " --use-auth true --api-key $KEY --secret {secret} --ssh-key ~/.ssh/id --key val/top1"
    words += " --second-pass greedy --name sk-learn-baseline-with-a-long-name-lr0_001"
    secrets = Secrets({})
    secrets.add_command([*words.split(), words, "param=pad_token=choice(aaaa, bbbb)"])
    assert secrets.placeholders == {}


def test_a_token_is_hidden_whatever_its_variable_is_called():
    assert Secrets({"HUB": f"hf_{KEY}{KEY}"}).hide(f"as hf_{KEY}{KEY}") == "as [secret:HUB]"


def test_a_sweep_does_not_take_a_secret_as_a_parameter(lab):
    space = f"{{command: ['true'], method: grid, parameters: {{api_key: {{value: {KEY}}}}}}}"
    said = lab.cli("sweep", "--space", "-", stdin=space, status=2).err
    assert "api_key holds a secret" in said and KEY not in said and not files_with(KEY, lab.path)


def test_only_the_owner_can_read_a_scripts_secret_and_resume_has_it(lab):
    args = ["--api-key", KEY, "db.password=hunter2"]
    lab.run(PRINTS_AND_RECORDS, "--trials", 2, "--cpu-slots", 1, "--detach", "--", *args)
    wait_for(lambda: not lab.processes())
    lab.cli("resume", "--trials", "+1")
    lab.cli("report")
    assert json.loads((lab.path / "argv-2").read_text()) == args
    assert "[secret:API_KEY]" in (lab.folder / "detached.log").read_text()
    for secret in (KEY, "hunter2"):
        assert files_with(secret, lab.folder) == {"values.json": 0o600}

    shutil.rmtree(lab.folder / "gpusched-secrets")  # as in another user's copy
    assert "API_KEY" in lab.cli("resume", "--trials", "+1", status=2).err
    lab.cli("resume", "--trials", "+1", env={"API_KEY": "their-own-1", "DB_PASSWORD": "theirs"})
    assert "their-own-1" in (lab.path / "argv-3").read_text()


def test_a_job_files_secrets_are_hidden(lab):
    jobs = f"export WANDB_API_KEY={KEY}\nHF_TOKEN=hf_{KEY[::-1]} sh -c 'env | tee seen; test -e ok'"
    lab.write(jobs, "jobs.txt", prelude="")
    said = lab.cli("queue", "jobs.txt", "--cpu-slots", 1, status=1).err
    (lab.path / "ok").touch()
    said += lab.cli("resume", "--rerun-failed").err + lab.cli("status", "--json").out
    lab.cli("report")
    for secret in (KEY, KEY[::-1]):
        assert secret in (lab.path / "seen").read_text() and secret not in said
        assert files_with(secret, lab.folder) == {"values.json": 0o600}


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("folder", [[], ["--dir", "out"], ["--dir", "."]])
def test_git_takes_the_users_files_and_none_of_a_run(lab, folder):
    subprocess.run(["git", "init", "-q"], cwd=lab.path, check=True)
    lab.run("def objective(trial): return 0", "--trials", 1, "--cpu-slots", 1, *folder)
    assert lab.spawn("git", "status", "--porcelain").finish().out == "?? study.py\n"


def test_the_password_of_a_url_in_a_command_is_known_to_the_logs():
    secrets = Secrets({})
    secrets.add_command(["--db=mysql://me:pw@db/x", "a redis://:one@h\nb ftp://me:two@h"])
    assert set(secrets.placeholders) == {"://me:pw@", "://:one@", "://me:two@"}
