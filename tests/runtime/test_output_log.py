from hypothesis import given
from hypothesis import strategies as st

from runtime.agent.commands.output_log import OutputLog

STREAMS = ("stdout", "stderr")
PIECES = st.lists(st.sampled_from([b"a", b"\xe6", b"\xb8", b"\xa9", "🙂".encode(), b"\xff"]))
WRITES = st.lists(st.tuples(st.sampled_from(STREAMS), PIECES.map(b"".join)))


def read(log, offset):
    start, pieces, data = log.page(offset)
    texts = dict.fromkeys(STREAMS, "")
    for stream, size in pieces:
        texts[stream], data = texts[stream] + data[:size].decode(), data[size:]
    return start, texts


@given(WRITES, st.integers(1, 60), st.integers(0, 80))
def test_what_is_kept_is_the_end_of_each_stream_in_whole_characters(writes, limit, offset):
    log = OutputLog(limit)
    for stream, chunk in writes:
        log.add(stream, chunk)
        assert log.trim(log.end)
        assert min(limit, log.end) - 3 <= log.end - log.start <= limit
    for stream in STREAMS:
        log.add(stream, b"", is_last=True)
    start, texts = read(log, offset)
    assert start + len("".join(texts.values()).encode()) == log.end
    for stream, text in texts.items():
        whole = b"".join(chunk for name, chunk in writes if name == stream)
        assert whole.decode(errors="replace").endswith(text)


def test_streams_that_alternate_are_bounded_too():
    log = OutputLog(2**20)
    for number in range(50_000):
        log.add(STREAMS[number % 2], b"x")
    assert not log.trim(0)
    assert (log.trim(log.end), log.end - log.start, len(log.page(0)[1])) == (True, 2**15, 2000)
