"""Deletion of directory trees."""

import os

from toolrun_runtimes.file_io import delete_tree


def test_delete_tree_removes_inaccessible_directories_without_following_symlinks(tmp_path):
    (tmp_path / "tree/inaccessible/inner").mkdir(parents=True)
    (tmp_path / "link_target").mkdir(0o750)
    (tmp_path / "tree/link").symlink_to(tmp_path / "link_target")
    (tmp_path / "tree/inaccessible").chmod(0)
    delete_tree(tmp_path / "tree")
    assert os.listdir(tmp_path) == ["link_target"] and (tmp_path / "link_target").stat().st_mode & 0o777 == 0o750


def test_delete_tree_removes_deep_tree_without_following_symlinks(tmp_path):
    (link_target := tmp_path / "link_target").mkdir()
    (link_target / "canary").touch()
    (tree_root := tmp_path / "tree").mkdir()
    directory_fd = os.open(tree_root, os.O_RDONLY)
    for _ in range(3000):
        os.mkdir("a", dir_fd=directory_fd)
        directory_fd, parent_fd = os.open("a", os.O_RDONLY, dir_fd=directory_fd), directory_fd
        os.close(parent_fd)
    os.symlink(link_target, "link", dir_fd=directory_fd)
    os.close(directory_fd)
    delete_tree(tree_root)
    assert not tree_root.exists() and (link_target / "canary").exists()
