"""Audio at a URL survives a failure that passes."""

import http.server
import io
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from ds_train.speech.audio import clips
from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.reading import read_audio

SAMPLES = np.arange(4000, dtype=np.float32) / 2**15


@pytest.fixture
def server(monkeypatch):
    """Gives each of `answers` once, and then the audio."""
    file = io.BytesIO()
    soundfile.write(file, SAMPLES, 16000, format="WAV")
    audio = file.getvalue()
    state = SimpleNamespace(answers=[], pauses=[])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            answer = state.answers.pop(0) if state.answers else 200
            self.send_response(200 if answer == "cut" else answer)
            self.send_header("Content-Length", str(len(audio)))
            if answer == 429:
                self.send_header("Retry-After", "7")
            self.end_headers()
            self.wfile.write(audio[:100] if answer == "cut" else audio)

    monkeypatch.setattr(clips, "time", SimpleNamespace(sleep=state.pauses.append))
    monkeypatch.setattr(clips, "_failures_in_a_row", Counter())
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01], daemon=True).start()
        state.clip = Clip(f"http://127.0.0.1:{listening.server_port}/a.wav")
        yield state
        listening.shutdown()


@pytest.mark.parametrize(("answers", "pauses"), [([503], [0.5]), ([502, "cut", 500], [0.5, 1, 2]), ([429], [7])])
def test_a_passing_failure_is_tried_again_with_back_off(server, answers, pauses):
    server.answers += answers
    assert read_audio(server.clip, 16000).tolist() == SAMPLES.tolist()
    assert server.pauses == pauses


def test_a_missing_file_is_not_tried_again(server):
    server.answers.append(404)
    with pytest.raises(BadUtterance, match="404"):
        read_audio(server.clip, 16000)


def test_a_host_that_stays_down_is_not_waited_for_at_each_file(server):
    server.answers += [503] * 100
    for _ in range(10):
        with pytest.raises(BadUtterance, match="503"):
            read_audio(server.clip, 16000)
    assert server.pauses == [0.5, 1, 2] * 3
