import threading

import jax

from meshwright.events import progress
from meshwright.worker import profiling


def test_a_profile_ends_early_once_the_worker_has_grown(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_position", (progress.Stage.STEPPING, 1, 0))
    monkeypatch.setattr(profiling, "_MOST_GROWTH_BYTES", 2**23)
    jax.devices()
    recording, held = threading.Thread(target=profiling.profile, args=[str(tmp_path), 600], daemon=True), []
    recording.start()
    while recording.is_alive() and len(held) < 200:
        held.append(b"x" * 2**22)
        recording.join(0.2)

    assert (tmp_path / "outcome").read_text() == ""
    assert "cut short" in (tmp_path / "note.txt").read_text()
    assert len(list(tmp_path.glob("plugins/profile/*/*.xplane.pb"))) == 1


def test_a_profiler_that_is_taken_gives_a_sentence_and_no_error(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_position", (progress.Stage.SCRIPT, 0, 0))
    with jax.profiler.trace(tmp_path / "the user's"):
        profiling.profile(str(tmp_path), 0.1)
    assert (tmp_path / "outcome").read_text().startswith("JAX's profiler failed: Profile has already")
