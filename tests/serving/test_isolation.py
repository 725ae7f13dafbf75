"""No request fails or holds up another. These tests wait for events, and time nothing."""

import asyncio
import io
import json
import tempfile
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import soundfile
from fastapi import HTTPException

from benchmarks.costly_inputs import noise
from raymiml import IMIMLC, read_dataset
from raymiml.estimators.fitted import FittedModel
from raymiml.serving import samples
from raymiml.serving import service as routes
from raymiml.serving.service import PredictionService
from tests import media

CLIP = noise(1, 8000)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    model = IMIMLC("paper", **media.SOUND).fit(read_dataset(media.write_recordings(folder, 12)))
    model.save(folder / "model")
    return model, folder


@pytest.fixture(scope="module")
def service(fitted):
    return PredictionService(str(fitted[1] / "model"), None)


def checked(service, content):
    return samples.read_request(service._model, content, False)


def app_of(service):
    async def predict_alone(request):
        return (await asyncio.to_thread(service.predict, [request]))[0]

    return service.build_app(predict_alone)


async def post(app, *chunks, stalls=False, pause=0):
    """Send a body in chunks, and give the status."""
    waiting, sent = list(chunks), []

    async def receive():
        await asyncio.sleep(pause if waiting else 10**6)
        return {"type": "http.request", "body": waiting.pop(0), "more_body": stalls or any(waiting)}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/predict", "query_string": b""}
    await app(scope | {"headers": [(b"content-type", b"audio/wav")]}, receive, send)
    return sent[0]["status"]


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 120))


def test_a_file_that_fails_within_a_batch_fails_alone(service, fitted):
    soundfile.write(with_nan := io.BytesIO(), [0, np.nan], 8000, "FLOAT", format="WAV")
    files = [fitted[1] / f"clip{number}.wav" for number in range(4)]
    contents = [file.read_bytes() for file in files]
    contents.insert(2, with_nan.getvalue())
    responses = service.predict([checked(service, content) for content in contents])
    assert [response.status_code for response in responses] == [200, 200, 422, 200, 200]
    answers = [json.loads(response.body) for response in responses]
    assert answers.pop(2) == {"detail": "sample 1: some of its samples are NaN or infinite."}
    found = [list(answer["predictions"][0]["probabilities"].values()) for answer in answers]
    np.testing.assert_allclose(found, fitted[0].predict_proba(files), atol=1e-5)


def test_an_unforeseen_failure_is_logged_and_shows_no_path(service, monkeypatch, caplog):
    def fail(model, data, context):
        raise OSError(f"No space left for {data.X[0]}")

    monkeypatch.setattr(FittedModel, "predict", fail)
    [response] = service.predict([checked(service, CLIP)])
    assert response.status_code == 500
    assert b"/" not in response.body
    assert tempfile.gettempdir() in caplog.text


def test_a_short_clip_is_answered_while_a_long_one_is_predicted(service, monkeypatch):
    started, may_end, predict = threading.Event(), threading.Event(), service.predict

    def hold_long_ones(requests):
        if len(requests[0].samples[0]) > len(CLIP):
            started.set()
            assert may_end.wait(120)
        return predict(requests)

    async def clients(app):
        long = asyncio.create_task(post(app, noise(10, 8000)))
        await asyncio.to_thread(started.wait, 120)
        statuses = [await post(app, noise(10, 8000)), await post(app, CLIP)]
        may_end.set()
        return [*statuses, await long]

    monkeypatch.setattr(service, "predict", hold_long_ones)
    monkeypatch.setattr(routes, "MAX_QUEUED_REQUESTS", 1)
    assert run(clients(app_of(service))) == [503, 200, 200]


def test_a_body_that_stalls_or_trickles_times_out(service, monkeypatch):
    monkeypatch.setattr(routes, "MAX_DELAY_SECONDS", 0.2)
    assert run(post(app_of(service), bytes(10**7), stalls=True)) == 408
    assert run(post(app_of(service), *[b"x"] * 100, pause=0.05)) == 408


def test_a_steady_upload_may_take_longer_than_the_delay(service, monkeypatch):
    monkeypatch.setattr(routes, "MAX_DELAY_SECONDS", 2)
    chunks = [CLIP[start : start + 600] for start in range(0, len(CLIP), 600)]
    monkeypatch.setattr(routes, "MIN_BYTES_PER_SECOND", 100)
    assert run(post(app_of(service), *chunks, pause=0.1)) == 200


def test_stalled_uploads_are_bounded_in_bytes_and_in_number(service, monkeypatch):
    async def clients(app):
        stalled = [asyncio.create_task(post(app, bytes(10**6), stalls=True))]
        await asyncio.sleep(0.05)
        statuses = [await post(app, noise(20, 8000)), await post(app, CLIP)]
        stalled.append(asyncio.create_task(post(app, b"x", stalls=True)))
        await asyncio.sleep(0.05)
        statuses.append(await post(app, CLIP))
        for upload in stalled:
            upload.cancel()
        await asyncio.wait(stalled)
        return [*statuses, await post(app, noise(20, 8000))]

    monkeypatch.setattr(routes, "MAX_DELAY_SECONDS", 1000)
    monkeypatch.setattr(routes, "MAX_HELD_BYTES", 10**6)
    monkeypatch.setattr(routes, "MAX_OPEN_REQUESTS", 2)
    assert run(clients(app_of(service))) == [503, 200, 503, 200]


def test_a_queue_holds_two_minutes_of_work():
    queue = routes.WorkQueue()
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(queue.holding(30))
        with pytest.raises(HTTPException, match="503"):
            stack.enter_context(queue.holding(30))
    with queue.holding(1000):
        pass


def test_the_work_of_a_client_that_hung_up_is_dropped_unless_it_has_begun():
    queue, may_end, done = routes.WorkQueue(), threading.Event(), []

    def work(name):
        may_end.wait(120)
        done.append(name)

    async def clients():
        calls = [asyncio.create_task(queue.run(1, work, name)) for name in "abc"]
        await asyncio.sleep(0)
        for call in calls[:2]:
            call.cancel()
        may_end.set()
        await calls[2]

    run(clients())
    assert done == ["a", "c"]
