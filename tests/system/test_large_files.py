from benchmarks.memory import GIB, round_trip_growth


def test_a_gibibyte_in_and_out_is_streamed(minio):
    assert max(round_trip_growth(minio, "process", GIB).values()) < 150_000_000
