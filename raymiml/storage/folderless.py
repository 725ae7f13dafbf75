"""An object store as a file system on which other libraries can make folders without any request.

Arrow's own `create_dir` asks about the bucket, which credentials for one prefix may not.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pyarrow import fs

from raymiml.storage.location import Location


def without_folders(location: Location) -> fs.FileSystem:
    filesystem = location.filesystem
    return filesystem if location.has_folders else fs.PyFileSystem(_Folderless(filesystem))


def _handed_on(method: str, **options: Any) -> Callable[..., Any]:
    """Make a method that calls the store's own."""
    return lambda self, *arguments: getattr(self.store, method)(*arguments, **options)


@dataclass(frozen=True)
class _Folderless(fs.FileSystemHandler):
    store: fs.FileSystem = field(hash=False)

    get_file_info = get_file_info_selector = _handed_on("get_file_info")
    normalize_path = _handed_on("normalize_path")
    move = _handed_on("move")
    copy_file = _handed_on("copy_file")
    delete_file = _handed_on("delete_file")
    open_input_file = _handed_on("open_input_file")
    open_input_stream = _handed_on("open_input_stream", compression=None)

    def open_output_stream(self, path: str, metadata: Any) -> Any:
        return self.store.open_output_stream(path, compression=None, metadata=metadata)

    def open_append_stream(self, path: str, metadata: Any) -> Any:
        return self.store.open_append_stream(path, compression=None, metadata=metadata)

    def get_type_name(self) -> str:
        return str(self.store.type_name)

    def create_dir(self, path: str, recursive: bool) -> None:
        pass

    def delete_dir(self, path: str, missing_dir_ok: bool = False) -> None:
        Location(self.store, path, path).delete_folder()

    delete_dir_contents = delete_dir

    def delete_root_dir_contents(self) -> None:
        raise OSError("A whole store is never emptied.")
