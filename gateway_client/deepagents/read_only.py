"""A folder of the Gateway's that an agent can only read."""

from deepagents.backends import FilesystemBackend, protocol

_REFUSAL = "ReadOnlyPath: this folder is read-only"


class ReadOnlyFolder(FilesystemBackend):
    """The async twins that it inherits call these."""

    def write(self, file_path: str, content: str) -> protocol.WriteResult:
        return protocol.WriteResult(_REFUSAL)

    def edit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> protocol.EditResult:
        return protocol.EditResult(_REFUSAL)

    def delete(self, file_path: str) -> protocol.DeleteResult:
        return protocol.DeleteResult(_REFUSAL)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[protocol.FileUploadResponse]:
        return [protocol.FileUploadResponse(path, protocol.PERMISSION_DENIED) for path, _ in files]
