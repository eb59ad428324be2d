import tempfile

from tuneyard.store.temporary import remove_abandoned_folders, temporary_folder

KILLED = """
import os, signal
from tuneyard.store.temporary import temporary_folder
with temporary_folder() as folder:
    (folder / "job.json").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_commands_folder_is_deleted_and_a_live_ones_is_kept(warm_python, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (other := tmp_path / "tuneyard-locks").mkdir()
    with temporary_folder() as live:
        assert warm_python.run("-c", KILLED, cwd=tmp_path, env={"TMPDIR": str(tmp_path)}).code == -9
        assert len(list(tmp_path.glob("*/job.json"))) == 1
        remove_abandoned_folders()
        assert set(tmp_path.iterdir()) == {live, other}
    assert list(tmp_path.iterdir()) == [other]
