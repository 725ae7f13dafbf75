import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raymiml import read_dataset

EXPECTED = [[1, 1], [0, 1], [0, 0]]


@pytest.fixture
def read(tmp_path):
    def read(text, **keywords):
        (tmp_path / "list.csv").write_bytes(text.encode())
        return read_dataset(tmp_path / "list.csv", **keywords)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "path,cat,dog\na.jpg,1,1\nb.jpg,0,1\nc/d.png,0,0\n",
        "\ufeff File ;cat;dog\r\na.jpg;TRUE;true\r\n;;\r\n\r\n b.jpg ;0;TRUE\r\nc\\d.png;0,0;no",
        "My pets,,,\n,,,\npath,cat,dog,\na.jpg,x,x,\nb.jpg,,x,\nc/d.png,,,\n",
        "Pets\npath\tcat\tdog\na.jpg\t1\t1\nb.jpg\t-1\t1\nc/d.png\t-1\t-1\n",
        ",path,cat,dog,width\n0,a.jpg,1e0,1.0,640\n1,b.jpg,0.0,1.0,1\n2,c/d.png,0.0,0.0,320\n",
        "path,labels\na.jpg,dog;cat\nb.jpg,dog\nc/d.png,\n",
        'Image,Tags\na.jpg,"cat, dog"\nb.jpg,dog\n./c/d.png,\n',
        "path;labels\na.jpg;cat,dog\nb.jpg;dog\nc/d.png;\n",
        "path,labels\na.jpg,\"['cat', 'dog']\"\nb.jpg,['dog']\nc/d.png,[]\n",
        "path,labels\na.jpg,['cat' 'dog']\nb.jpg,['dog']\nc/d.png,[]\n",
        'path,labels\na.jpg, "cat, dog"\nb.jpg, "dog"\nc/d.png,\n',
        'path,labels\na.jpg,"{cat,dog}"\nb.jpg,{dog}\nc/d.png,{}\n',
        "path,label\na.jpg,cat\nb.jpg,dog\na.jpg,dog\nc/d.png,\n",
    ],
)
def test_the_usual_spellings_give_the_same_data(read, text, tmp_path):
    (tmp_path / "a.jpg").touch()
    data = read(text)
    assert [str(tmp_path / name) for name in ("a.jpg", "b.jpg", "c/d.png")] == data.X
    assert (data.label_names, data.Y.tolist()) == (["cat", "dog"], EXPECTED)


def test_ids_groups_and_unchecked_entries(read):
    data = read(
        "ID,path,site,cat,dog\n007,a.jpg,x,1,\n008,b.jpg,y,0,?\n9,c.jpg,y,0,1", group="Site"
    )
    assert (data.ids, data.groups) == (["007", "008", "9"], ["x", "y", "y"])
    np.testing.assert_array_equal(data.Y, [[1, np.nan], [0, np.nan], [0, 1]])


def test_spaces_separate_only_where_cells_are_combinations(read):
    def names(*cells):
        rows = (f"{number}.jpg,{cell}" for number, cell in enumerate(cells))
        return read("\n".join(["path,tags", *rows])).label_names

    assert names("haze", "haze road", "road") == ["haze", "road"]
    assert names("hot dog", "dog", "stop sign") == ["dog", "hot dog", "stop sign"]
    with pytest.raises(ValueError, match="one label or several"):
        names("haze road", "clear haze road")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("path,cat\n", "no rows"),
        ("path,cat\na.jpg,1\n\nb.jpg,2\nc.jpg,0\n", 'line 4: label "cat" is "2"'),
        ("path,labels\na.jpg,cat\nb.jpg,cat,dog\nc.jpg,dog\n", "line 3: the row has 3 values"),
        ("path,cat\n,1\n", 'line 2: column "path" is empty'),
        ("path,cat,cat\na.jpg,1,0\n", 'more than one column is called "cat"'),
        ("left,right,cat\na.jpg,b.jpg,1\n", "several columns name pictures"),
        ("path,labels,seen\na.jpg,cat,1\nb.jpg,,0\n", '"labels", "seen" could be a label'),
        ('path,labels\na.jpg,cat;dog\nb.jpg,"cat,dog"\n', "one label or several"),
        ("path,labels\na.jpg,0 1 1\nb.jpg,1 0\n", "lists of 0 and 1"),
        ('path,labels,note\na.jpg,cat,"5 inch\nb.jpg,dog,\n', "line 2.*swallows the next rows"),
        ('path,labels\na.jpg,"cat\nb.jpg,dog\n', "line 2.*close every quote"),
    ],
)
def test_faults_name_the_place(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_pictures_without_labels(read, tmp_path):
    assert read("path\na.jpg\n").Y is None
    for name in ("10.jpg", "2.PNG", "._2.PNG", "notes.txt"):
        (tmp_path / name).touch()
    assert read_dataset(tmp_path).ids == ["2.PNG", "10.jpg"]


def test_parquet_lists_pictures_too(tmp_path):
    pq.write_table(pa.table({"path": ["a.jpg"], "labels": [["cat"]]}), tmp_path / "list.parquet")
    assert [str(tmp_path / "a.jpg")] == read_dataset(tmp_path / "list.parquet").X
