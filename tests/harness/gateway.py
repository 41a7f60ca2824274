import anyio


async def content_of(storage, record, user_id="ada"):
    return b"".join([chunk async for chunk in await storage.open_read(record.file_id, user_id)])


async def tree_of(storage, thread_id="t1", user_id="ada"):
    """Each current file's bytes by its path."""
    listed = await storage.list_files(user_id, thread_id)
    return {each.logical_path: await content_of(storage, each, user_id) for each in listed}


async def eventually(condition, seconds=30):
    """Return the first true value that `await condition()` gives."""
    with anyio.fail_after(seconds):
        while not (value := await condition()):  # noqa: ASYNC110
            await anyio.sleep(0.05)
    return value
