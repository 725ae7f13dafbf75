import pytest

from raymiml import read_dataset, run
from tests.data.readers.helpers import follow, paths, quietly
from tests.helpers import TINY, cli, write_pictures


def listing(*names, more=""):
    return {
        "d.csv": "\n".join([f"picture,tags{more and ',more'}", *(f"{n},cat{more}" for n in names)])
    }


@pytest.mark.parametrize(
    ("names", "files"),
    [
        (["a", "b.1"], ["a.jpg", "b.1.PNG"]),
        (["a.jpg", "b.jpg"], ["photos/a.jpg", "photos/b.jpg"]),
        (["a", "b"], ["part_1/images/a.png", "part_2/images/b.png"]),
        (["x/a.jpg", "y\\a.jpg"], ["data/x/a.jpg", "data/y/a.jpg"]),
    ],
)
def test_pictures_are_found_below_the_list_and_without_their_ending(write, names, files):
    write(*files, ".cache/a.jpg", files=listing(*names))
    assert paths(quietly("d.csv")) == paths(quietly("d.csv", features="picture")) == files


@pytest.mark.parametrize("header", ["id", "photo"])
@pytest.mark.parametrize("start", ["", "1.2.826."])
def test_numbers_name_pictures_too(write, header, start):
    files = [f"train/{start}{n}.jpg" for n in (7, 8)]
    write(*files, files={"d.csv": f"{header},cat\n{start}7,1\n{start}8,0"})
    assert paths(quietly("d.csv")) == files


def test_a_first_row_that_names_a_picture_is_not_lost(write):
    write("ab.jpg", "cd.jpg", "ef.jpg", files={"d.csv": "ab,fox\ncd,dog;cat\nef,cat"})
    with pytest.raises(ValueError, match="first row names one of the pictures") as caught:
        read_dataset("d.csv")
    assert follow(caught.value)[0].label_names == ["cat", "dog", "fox"]


def test_a_picture_missing_from_the_lists_folder_is_not_taken_from_another(write):
    write("a.jpg", "thumbnails/a.jpg", "thumbnails/b.jpg", files=listing("a.jpg", "b.jpg"))
    assert paths(quietly("d.csv")) == ["a.jpg", "b.jpg"]


def test_two_matches_are_refused(write):
    write("a.jpg", "masks/a.png", "photos/a.jpg", files=listing("a"))
    with pytest.raises(ValueError, match=r'"a" could be a\.jpg or masks') as caught:
        read_dataset("d.csv")
    assert list(map(paths, follow(caught.value))) == [["a.jpg"], ["masks/a.png"], ["photos/a.jpg"]]
    write("photos/a.png")
    with pytest.raises(ValueError, match="with their endings"):
        read_dataset("d.csv", root="photos")


def test_root_finds_the_paths_of_another_machine(write):
    write("here/x/a.jpg", "here/y/a.jpg", files=listing("C:\\old\\x\\a.jpg", "C:\\old\\y\\a.jpg"))
    assert paths(quietly("d.csv", root="here")) == ["here/x/a.jpg", "here/y/a.jpg"]
    assert quietly("d.csv").X[0] == "C:\\old\\x\\a.jpg"
    with pytest.raises(ValueError, match="there: there is no such folder"):
        read_dataset("d.csv", root="there")


@pytest.mark.parametrize("ending", [".jpg", ".wav"])
@pytest.mark.parametrize(
    ("text", "are_there", "readings"),
    [
        ("file,age,cat\na{0},40,1\nb{0},50,0", True, ["files"]),
        ("file,age,cat\na{0},40,1\nb{0},50,0", False, ["files", "numbers"]),
        ("file,age,cat\na{0},40.5,1\nb{0},50,0", True, ["files", "numbers"]),
        ("file,age,cat\na,40,1\nb,50,0", True, ["files", "numbers"]),
        ("file,age,cat\na,40,1\nb,50,0", False, ["numbers"]),
        ("file,f0,f1,f2,cat\na{0},.1,.2,.3,1\nb{0},.4,.5,.6,0", True, ["files", "numbers"]),
        ("file,f0,f1,f2,cat\na{0},.1,.2,.3,1\nb{0},.4,.5,.6,0", False, ["numbers"]),
        ("file,f0,f1,f2,cat\na,.1,.2,.3,1\nb,.4,.5,.6,0", True, ["numbers"]),
        ("clip,low,cat\na,.1,1\na,.2,1\nb,.4,0", True, ["numbers"]),
    ],
)
def test_files_beside_numbers(write, ending, text, are_there, readings):
    write(*[f"{name}{ending}" for name in "ab" if are_there], files={"d.csv": text.format(ending)})
    if len(readings) > 1:
        with pytest.raises(ValueError, match="the samples could be") as caught:
            read_dataset("d.csv")
    found = follow(caught.value) if len(readings) > 1 else [quietly("d.csv")]
    assert ["numbers" if data.n_features else "files" for data in found] == readings


def test_a_name_that_fits_a_recording_and_a_picture_is_asked_about(write):
    write("sound/a.wav", "plots/a.png", "notes/a.txt", files=listing("a"))
    with pytest.raises(ValueError, match="could be") as caught:
        read_dataset("d.csv")
    assert [data.kind for data in follow(caught.value)] == ["pictures", "recordings"]


@pytest.mark.parametrize("files", [["x/a_red.png", "x/a_blue.png"], ["h5/a_1.h5"], ["a_left.wav"]])
def test_files_whose_names_only_start_with_the_id_are_named(write, files):
    write(*files, files=listing("a"))
    with pytest.raises(ValueError, match=f"only the start of files' names.*{files[0]}"):
        read_dataset("d.csv")


def test_rows_that_are_ballots_are_not_joined_unasked(write):
    write(files={"d.csv": "path,by,tags\na.jpg,w1,cat\na.jpg,w2,cat|dog\nb.jpg,w1,dog"})
    with pytest.raises(ValueError, match="votes of several annotators") as caught:
        read_dataset("d.csv")
    assert follow(caught.value)[-1].Y.tolist() == [[1, 1], [0, 1]]
    write(files={"d.csv": "path,worker,tags\na.jpg,w1,cat\na.jpg,w2,dog\n"})
    with pytest.raises(ValueError, match="--annotator worker"):
        read_dataset("d.csv")


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
def test_a_jobs_root_starts_at_its_file_and_the_model_reads_a_folder(write, tmp_path):
    write_pictures(tmp_path / "pictures", 12)
    rows = (f"{n},{'cat' if n % 2 else 'dog'}" for n in range(12))
    job = "data: {train: d.csv, root: ../pictures, features: picture}\nray: 'off'\nmodel: "
    files = {
        "d.csv": "\n".join(["picture,tags", *rows]),
        "job.yaml": f"{job}{TINY | {'n_epochs': 1}}",
    }
    write(files={f"jobs/{name}": text for name, text in files.items()})
    run("jobs/job.yaml", "run")
    assert "for 12 samples" in cli("predict", "run", "pictures", "-o", "p.csv", "--ray=off").stdout
