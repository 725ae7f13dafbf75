"""An object store as a file system on which other libraries can make folders without any request.

Arrow's own `create_dir` asks about the bucket, which credentials for one prefix may not.
"""

from typing import Any

from pyarrow import fs

from raymiml.storage.location import Location


def without_folders(location: Location) -> fs.FileSystem:
    filesystem = location.filesystem
    return filesystem if location.has_folders else fs.PyFileSystem(_Folderless(filesystem))


class _Folderless(fs.FileSystemHandler):
    def __init__(self, store: fs.FileSystem) -> None:
        self._store = store

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Folderless) and self._store == other._store

    def __hash__(self) -> int:
        return hash(self._store.type_name)

    def get_type_name(self) -> str:
        return str(self._store.type_name)

    def create_dir(self, path: str, recursive: bool) -> None:
        pass

    def delete_dir(self, path: str) -> None:
        Location(self._store, path, path).delete_folder()

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        self.delete_dir(path)

    def delete_root_dir_contents(self) -> None:
        raise OSError("A whole store is never emptied.")

    def delete_file(self, path: str) -> None:
        self._store.delete_file(path)

    def get_file_info(self, paths: list[str]) -> Any:
        return self._store.get_file_info(paths)

    def get_file_info_selector(self, selector: fs.FileSelector) -> Any:
        return self._store.get_file_info(selector)

    def normalize_path(self, path: str) -> Any:
        return self._store.normalize_path(path)

    def move(self, src: str, dest: str) -> None:
        self._store.move(src, dest)

    def copy_file(self, src: str, dest: str) -> None:
        self._store.copy_file(src, dest)

    def open_input_file(self, path: str) -> Any:
        return self._store.open_input_file(path)

    def open_input_stream(self, path: str) -> Any:
        return self._store.open_input_stream(path, compression=None)

    def open_output_stream(self, path: str, metadata: Any) -> Any:
        return self._store.open_output_stream(path, compression=None, metadata=metadata)

    def open_append_stream(self, path: str, metadata: Any) -> Any:
        return self._store.open_append_stream(path, compression=None, metadata=metadata)
