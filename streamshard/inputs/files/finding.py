"""The files that an input's name stands for."""

from __future__ import annotations

import functools
import os
import posixpath
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from streamshard.errors import InputError
from streamshard.inputs.files import leftovers, patterns
from streamshard.inputs.files.opening import File, is_remote, options_for, reaching
from streamshard.inputs.files.remote_file import true_size
from streamshard.inputs.files.tree import Details, Entries, Tree, is_folder, tree_of
from streamshard.storage.chained_urls import WEB, split_query
from streamshard.storage.redaction import shown
from streamshard.storage.threads import concurrently

# What the backends call the detail that changes when a file does. Hashes come before times, which can be coarse.
_VERSIONS = (
    *("ETag", "etag", "blob_id", "sha", "hex", "generation", "md5Hash", "md5Checksum", "md5", "content_hash", "CRC"),
    *("checksum", "Content-MD5", "Digest", "mtime", "last_modified", "Last-Modified", "LastModified", "modify"),
    *("modified", "modificationTime", "modifiedTime", "updated", "created"),
)
_CHAIN = re.compile(r"((?:\w*cached?::)*)(.*?)((?:::.*)?)", re.DOTALL)
_EXTENSION = re.compile(r"\.[\w.]*$")
_ASKED_AT_ONCE = 1024
_GROWTH = 8  # How much further a search lists when it has found too few files.
Output = str | Callable[[str], bool]  # The folder that is written to, or a test for the URLs of its own files.


class _Address(NamedTuple):
    """A name in three pieces, of which `url` has the path: `simplecache::`, `zip://a.csv` and `::s3://b/c.zip`."""

    caches: str
    url: str
    archive: str

    @classmethod
    def of(cls, name: str) -> _Address:
        """Splits an input's name into its caches, its path and its archive."""
        chain = _CHAIN.fullmatch(name)
        if not chain or not is_remote(name):
            return cls("", name, "")
        caches, url, archive = chain.groups()
        return cls(caches, url if "://" in url else f"{url}://", archive)

    def at(self, url: str) -> str:
        """Another URL, with this address's caches before it and its archive after it."""
        return self.caches + url + self.archive


def find(
    name: str, storage_options: Mapping[str, Any] | None = None, output: Output | None = None, most: int | None = None
) -> list[File]:
    """The files of a name, a folder or a pattern, less those of the `output`.

    They are sorted by name, except that braces keep their own order. With `most`, it may give only the first files,
    but at least so many.
    """
    search = _Search(name, options_for(name, storage_options), output, most)
    with reaching(shown(name)):
        try:
            files = search.files()
        except InputError as error:
            raise error if error.file else error.at(shown(name), None) from None
    if not files and search.met_output:
        raise InputError("its files are all in the output. Give --output another folder.", file=shown(name))
    if not files:
        raise InputError("no file is there. Check the name, folder or glob.", file=shown(name))
    return files


def relative(name: str, files: list[File]) -> dict[str, File]:
    """The files that `find` gave for a name, by their paths below the folder, or below the fixed start of the glob."""
    paths = [_Address.of(file.url).url for file in files]
    given = _Address.of(name).url if is_remote(name) else Tree().path_of(name)
    if paths == [given]:
        return {posixpath.basename(shown(given)): files[0]}
    shared = posixpath.commonprefix([given.rstrip("/") + "/", *paths])
    folder_end = shared.rfind("/") + 1
    return {path[folder_end:]: file for path, file in zip(paths, files, strict=True)}


def path_of(file: File) -> str:
    """The file's URL without its caches, its archive or a query, so that it ends in the file's folders and name."""
    return split_query(_Address.of(file.url).url)[0]


def is_there(folder: str, name: str, file: File) -> bool:
    """Whether a folder on the `path_of` a file has an entry of this name, as far as its storage will tell."""
    address = _Address.of(file.url)
    url = f"{folder}/{name}"
    tree = tree_of(address.at(url), file.storage_options)
    with reaching(shown(url)):
        return bool(tree.about(tree.path_of(url + address.archive), pattern=True))


def first_subfolders(folder: str, file: File) -> list[str]:
    """The subfolders among the first entries of a folder on the `path_of` a file. Their names end in a slash."""
    address = _Address.of(file.url)
    tree = tree_of(address.at(folder), file.storage_options)
    with reaching(shown(folder)):
        path = tree.path_of(folder + address.archive)
        entries = tree.first(1).entries(path and path.rstrip("/") + "/")
    return [name for name in entries if name.endswith("/") and _may_be_data(name)]


def find_beside(folder: str, name: str, file: File) -> list[File]:
    """The files, if any, in a subfolder of a folder on the `path_of` a file."""
    url = _Address.of(file.url).at(f"{folder}/{name}")
    with reaching(shown(url)):
        return _Search(url, dict(file.storage_options), None).files()


class _Search:
    """Finds the files of one input. Their URLs begin as its name does, since a backend's paths lack the host."""

    def __init__(self, name: str, options: dict[str, Any], output: Output | None, most: int | None = None) -> None:
        self._most = most
        self._name = name
        self._address = _Address.of(name)
        self._options = options
        self._remote = is_remote(name)
        self._is_output = output if callable(output) else _test_of_being_in(output)
        self.met_output = False
        self._trees: dict[str, Tree] = {}
        self._relative_path = functools.cache(os.path.relpath)

    def files(self) -> list[File]:
        """The files that the name stands for: taken as it is, or else with its braces expanded."""
        url = self._address.url
        # A name is first taken as it is, so that "data[1].jsonl" and "{a,b}/*.csv" need no escaping if they are there.
        # No host or bucket has a brace in its name.
        in_host = re.match(r"\w+://([^/]*@)?[^/@]*\{[^/@]*/", url) and not self._address.archive
        found = [] if in_host else self._of(url, has_braces="{" in url)
        if found:
            return found
        urls = patterns.expand(url)
        return [] if urls == [url] else self._of_expanded(urls)

    def _of_expanded(self, urls: list[str]) -> list[File]:
        """The files of the names that braces stand for. Refuses a name that has none where others do."""
        files: dict[str, File] = {}
        matched: dict[str, bool] = {}
        if not any(map(_wildcard, urls)):
            urls = urls[: self._most]
        for one, found in zip(urls, self._of_each(urls), strict=True):
            if not found and not _wildcard(one):
                raise InputError("no file is there. Fetch it, or leave it out of the braces.", file=shown(one))
            # "*.{jpg,png}" asks for either kind, but "{train,valid}/*" for both folders.
            stem = _EXTENSION.sub("", one)
            matched[stem] = matched.get(stem, False) or bool(found)
            files.update((file.url, file) for file in found)
            if self._has_enough(files):
                return list(files.values())
        unmatched = [one for one in urls if not matched[_EXTENSION.sub("", one)]]
        if unmatched and files:
            raise InputError("no file matches. Fetch them, or leave this out of the braces.", file=shown(unmatched[0]))
        return list(files.values())

    def _has_enough(self, found: Sized) -> bool:
        """Whether the search has as many files as were asked for."""
        return self._most is not None and len(found) >= self._most

    def _of_each(self, urls: Sequence[str]) -> Iterator[list[File]]:
        """The files of each of these names, in order. Remote names without wildcards are asked about concurrently."""
        # Globs take turns, since they share listings.
        if any(map(_wildcard, urls)) or not self._tree(urls[0]).concurrent:
            yield from map(self._of, urls)
        else:
            for start in range(0, len(urls), _ASKED_AT_ONCE):
                yield from concurrently(self._of, urls[start : start + _ASKED_AT_ONCE])

    def _tree(self, url: str) -> Tree:
        """The tree of the disk or server that has this URL, which is made once."""
        server = "/".join(url.split("/")[:3]) if self._remote and not self._address.archive else ""
        if server not in self._trees:
            self._trees[server] = tree_of(self._address.at(url), self._options)
        return self._trees[server]

    def _of(self, url: str, has_braces: bool = False) -> list[File]:
        """The files of one name whose braces, if it has any, stand for themselves."""
        wildcard = _wildcard(url)
        cut = url.rfind("/", 0, wildcard.start()) + 1 if wildcard else len(url)
        start = url[:cut]
        pattern = url[cut:]
        tree = self._tree(start)
        path = tree.path_of(start + self._address.archive)
        folder = path if path.endswith("/") or not path else f"{path}/"
        base = start.removesuffix("/") + "/" if self._remote else folder
        if pattern:
            path = folder + pattern.rstrip("/")
        details = tree.about(path, bool(pattern) or has_braces)
        if details and not is_folder(details):
            given = self._address.at(url)
            return [self._file(tree, path, details, given if self._remote else path, given)]

        def search(tree: Tree) -> list[File]:
            if details:
                found = self._data(tree, f"{path.rstrip('/')}/" if pattern else folder, url)
            else:
                found = self._matches(tree, folder, pattern, base) if pattern else {}
            return self._files_of(tree, found, folder, base)

        if self._most is None:
            return search(tree)
        listed = self._most
        while True:
            start_of_tree = tree.first(listed)
            files = search(start_of_tree)
            # Braces that match none of the first names are meant to be expanded.
            if start_of_tree.horizon is None or self._has_enough(files) or (has_braces and not files):
                return files
            listed *= _GROWTH

    def _files_of(self, tree: Tree, found: Entries, folder: str, base: str) -> list[File]:
        """The sorted files of entries below a folder whose URL is `base`, up to the tree's horizon."""
        files = []
        for path in sorted(filter(tree.is_known, found)):
            location = self._address.at(base + path[len(folder) :])
            if self._is_output(location):
                self.met_output = True
            else:
                files.append(self._file(tree, path, found.pop(path), location, self._label(location)))
        return files

    def _matches(self, tree: Tree, root: str, pattern: str, base: str) -> Entries:
        """The entries that a glob matches below `root`."""
        found: Entries = {}
        if self._remote or tree.about(root):
            steps = re.sub("/+", "/", pattern).split("/")
            for path, details in _glob(tree, root, steps):
                if path.endswith("/"):
                    found.update(self._data(tree, path, base + path[len(root) :]))
                else:
                    found[path] = details
        if denied := [folder for folder in tree.denied if not folder.endswith("/lost+found/")]:
            raise InputError(f"it leads into {denied[0]}, which you may not read. Get access, or narrow the glob.")

        def folders_of(path: str) -> list[str]:
            return path[len(root) :].split("/")[:-1]

        # A tool's own folder is left out, unless the pattern names it.
        unnamed = {name for path in found for name in folders_of(path) if name not in pattern}
        of_tools = {name for name in unnamed if leftovers.is_leftover(f"{name}/") and not name.startswith(".")}
        return {path: details for path, details in found.items() if of_tools.isdisjoint(folders_of(path))}

    def _data(self, tree: Tree, root: str, url: str) -> Entries:
        """The files in a folder and below it, without what tools left there."""
        found: Entries = {}
        for folder in tree.walk(root, _may_be_data):
            entries = tree.entries(folder)
            if folder in tree.denied:
                raise tree.denied[folder]
            for name, details in entries.items():
                # Some stores mark a folder with an empty file of its name.
                marker = f"{name}/" in entries and not details.get("size")
                if not (name.endswith("/") or marker or leftovers.is_leftover(name)):
                    found[folder[len(root) :] + name] = details
        left_out = leftovers.doubtful(shown(url), found)
        return {root + path: details for path, details in found.items() if path not in left_out}

    def _label(self, url: str) -> str:
        """The name by which messages call a file: relative if the user's name was, and otherwise its URL."""
        if self._remote or os.path.isabs(self._name):
            return url
        folder, _, name = url.rpartition("/")
        return f"{self._relative_path(folder or '/')}/{name}".removeprefix("./")

    def _file(self, tree: Tree, path: str, details: Details, url: str, name: str) -> File:
        """The `File` for a listed entry. Refuses a broken link, and anything but a regular file."""
        name = shown(name)
        if not details:
            raise InputError("it is a link to nothing. Fetch its target, or remove it.", file=name)
        if details["type"] != "file":
            raise InputError("it is not a regular file. Save its content to a file and convert that.", file=name)
        if details.get("size") is None:
            details = tree.about(path)
        version = version_of(details)
        size = true_size(url, self._options, details, version)
        if size is None:
            reason = "its server does not tell its size, which is too large to hold. Download it and convert the copy."
            raise InputError(reason, file=name)
        return File(name, url, size, self._options, version)


def _may_be_data(name: str) -> bool:
    return not leftovers.is_leftover(name)


def _test_of_being_in(folder: str | None) -> Callable[[str], bool]:
    """Returns a test of whether a URL lies in this folder. With no folder, none does."""
    if not folder:
        return lambda url: False
    start = (folder if is_remote(folder) else Tree().path_of(folder)).rstrip("/") + "/"
    return lambda url: url.startswith(start)


def version_of(details: Details) -> str:
    """Text that changes when the file does. Where nothing shows a change, the file counts as changed."""
    return str(next((details[key] for key in _VERSIONS if details.get(key)), None) or uuid.uuid4())


def _wildcard(url: str) -> re.Match[str] | None:
    """The first wildcard in a URL's path. A password has none, and a web address's question mark is not one."""
    login = re.match(r"\w+://[^/]*@", url)
    pattern = r"[*\[]" if url.startswith(WEB) else r"[*?\[]"
    return re.compile(pattern).search(url, login.end() if login else 0)


def _glob(tree: Tree, folder: str, steps: Sequence[str]) -> Iterator[tuple[str, Details]]:
    """The paths below a folder that match a pattern's steps. A last step that is empty asks for folders alone."""
    step, *rest = steps
    if not step:
        yield folder, {}
    elif step == "**":
        for below in tree.walk(folder, lambda name: not name.startswith(".")):
            for path, details in _glob(tree, below, rest or ["*"]):
                # The walk comes to the folders by itself, and knows which of them lead back up.
                if not (path.endswith("/") and rest in ([], ["*"])):
                    yield path, details
    elif step in (".", ".."):
        yield from _glob(tree, f"{folder}{step}/", rest or [""])
    else:
        matches = patterns.matcher(step)
        for name, details in sorted(tree.entries(folder).items()):
            if not matches(name.removesuffix("/")):
                continue
            if not rest:
                yield folder + name, details
            elif name.endswith("/"):
                yield from _glob(tree, folder + name, rest)
