import hashlib

ODD_VALUES = ["", "\0", "\n", "é" * 70_000, -1, 2**80, 1e300, [[]], [None], {"": {}}, {"a": 1}]

# For each tool that names an environment, the other fields of a request that would succeed.
SOUND_FIELDS = {
    "get_environment_status": {},
    "get_environment_history": {},
    "get_resource_usage": {},
    "execute_command": {"command": "touch made"},
    "write_file": {"path": "/workspace/f", "content": "x"},
    "read_file": {"path": "/workspace/f"},
    "edit_file": {"path": "/workspace/f", "old_string": "x", "new_string": "y"},
    "list_dir": {"path": "/workspace"},
    "grep_files": {"path": "/workspace", "pattern": "x"},
    "glob_files": {"path": "/workspace", "pattern": "*"},
    "upload_file": {
        "remote_path": "/workspace/f",
        "content_base64": "eA==",
        "sha256": hashlib.sha256(b"x").hexdigest(),
    },
    "download_file": {"remote_path": "/workspace/f"},
    "move_file": {"source": "/workspace/f", "destination": "/workspace/g"},
    "delete_file": {"path": "/workspace/g"},
    "watch_files": {"path": "/workspace"},
    "open_terminal": {},
    "list_terminals": {},
    "close_terminal": {"terminal_id": "term_0"},
    "expose_port": {"port": 8000},
    "list_previews": {},
    "revoke_preview": {"preview_id": "prev_0"},
    "start_command": {"command": "true"},
    "list_commands": {},
    **{
        name: {"command_id": "cmd_0"}
        for name in ("read_command_output", "send_command_input", "wait_command", "cancel_command")
    },
    "execute_in_session": {"command": "touch made"},
    "run_python": {"code": "1"},
    "close_session": {},
    "sync_outputs": {},
    "add_inputs": {"input_objects": []},
    "extend_environment": {"max_runtime_seconds": 600},
    "begin_run": {"run_id": "r"},
    "end_run": {"run_id": "r"},
    "snapshot_environment": {},
    "roll_back_environment": {"snapshot_id": "snap_0"},
    "fork_environment": {},
    "pause_environment": {},
    "resume_environment": {},
    "destroy_environment": {},
}
# The same for those that name a workdir.
WORKDIR_FIELDS = {
    "create_environment": {},
    "get_workdir": {},
    "list_workdir_files": {},
    "glob_workdir_files": {"pattern": "*"},
    "grep_workdir_files": {"pattern": "x"},
    "preview_workdir_file": {"path": "/workspace/f"},
    "download_workdir_file": {"path": "/workspace/f"},
    "upload_workdir_file": {
        "path": "/workspace/f",
        "content_base64": "eA==",
        "sha256": hashlib.sha256(b"x").hexdigest(),
    },
    "unpack_workdir_files": {},
    "delete_workdir_file": {"path": "/workspace/f"},
    "hash_workdir_files": {},
    "delete_workdir": {},
}


def refusal(response):
    """The status, code and message of an error, which must have the documented form."""
    body = response.json()
    assert body["request_id"] == response.headers["x-request-id"]
    return response.status_code, body["code"], body["error"]
