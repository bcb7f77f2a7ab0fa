"""Tests of the allocation of output file names."""

from caffe_lite.fileio.output_names import OutputNames


def test_reserve_paths_avoids_inputs_and_earlier_names_in_any_case(tmp_path):
    names = OutputNames(tmp_path, [tmp_path / "a.jpg"])
    stems = [names.reserve_paths(stem, [".jpg"])[0].stem for stem in "aAb"]
    assert stems == ["a_2", "A_3", "b"]


def test_reserve_paths_tries_each_name_once_for_equal_stems(tmp_path):
    (tmp_path / "a.jpg").touch()
    names = OutputNames(tmp_path, [])
    tried_stems = []

    def is_usable(path):
        tried_stems.append(path.stem)
        return not path.exists()

    stems = [names.reserve_paths("a", [".jpg"], is_usable)[0].stem for _ in range(2)]
    assert stems == ["a_2", "a_3"]
    assert tried_stems == ["a", "a_2", "a_3"]
