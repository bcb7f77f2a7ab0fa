"""Encodings, tag spellings and limits of XML files."""

import pytest

from caffe_lite.datasets.readers.xml_documents import get_tag, get_text, index_children, parse_xml
from caffe_lite.errors import CaffeError

from support.labeled import create_file


def declare_encoding(encoding, name="猫"):
    return f'<?xml version="1.0" encoding="{encoding}"?>\n<name>{name}</name>'


@pytest.mark.parametrize(
    "content",
    [
        "<name>猫</name>".encode(),
        "<name>猫</name>".encode("utf-16"),
        declare_encoding("GB2312").encode("gb2312"),
        declare_encoding("GBK").encode("gbk"),
        declare_encoding("cp936").encode("gbk"),
        declare_encoding("utf8").encode(),
        declare_encoding("Shift_JIS").encode("shift_jis"),
        ("\r\n" + declare_encoding("UTF-8")).encode(),
        ("\r\n" + declare_encoding("GB2312")).encode("utf-8-sig"),
        "<!DOCTYPE name><name><!-- a comment -->猫</name>".encode(),
    ],
    ids=[
        "utf8",
        "utf16",
        "gb2312",
        "gbk",
        "windows_code_page",
        "utf8_alias",
        "shift_jis",
        "blank_line",
        "stale_declaration",
        "doctype",
    ],
)
def test_parse_xml_decodes_text_as_editors_save_it(tmp_path, content):
    assert get_text(parse_xml(create_file(tmp_path / "a.xml", content))) == "猫"


def test_parse_xml_keeps_backslash_and_tilde_in_shift_jis(tmp_path):
    content = declare_encoding("Shift_JIS", "猫\\a~1.jpg").encode("shift_jis")
    assert get_text(parse_xml(create_file(tmp_path / "a.xml", content))) == "猫\\a~1.jpg"


def test_parse_xml_reads_gbk_characters_in_file_that_declares_gb2312(tmp_path):
    content = declare_encoding("GB2312", "貓").encode("gbk")
    assert get_text(parse_xml(create_file(tmp_path / "a.xml", content))) == "貓"


@pytest.mark.parametrize(
    "content",
    [
        "<name>é</name>".encode("cp1252"),
        declare_encoding("UTF-8", "汽车").encode("gbk"),
        declare_encoding("unknown").encode(),
    ],
    ids=["undeclared", "misdeclared", "unknown"],
)
def test_parse_xml_names_wrong_encoding(tmp_path, content):
    with pytest.raises(CaffeError, match=r"a\.xml:\d: .*save the file as UTF-8"):
        parse_xml(create_file(tmp_path / "a.xml", content))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        '\t<!DOCTYPE a [\n<!ENTITY name "cat">]><a label="&name;"/>',
        '<!DOCTYPE a [\n<!ATTLIST a label CDATA "cat">]><a/>',
        '<!DOCTYPE a SYSTEM "a.dtd">\n<a>&name;</a>',
        '<!DOCTYPE a SYSTEM "a.dtd">\n<a label="&name;"/>',
    ],
    ids=["entity", "default_attribute", "external_in_text", "external_in_attribute"],
)
def test_parse_xml_rejects_values_from_a_dtd(tmp_path, text, encoding):
    create_file(tmp_path / "a.dtd", '<!ENTITY name "cat">')
    with pytest.raises(CaffeError, match=r"a\.xml:2: XML's entities and default attributes"):
        parse_xml(create_file(tmp_path / "a.xml", text.encode(encoding)))


def test_parse_xml_accepts_nesting_at_the_limit(tmp_path):
    assert get_tag(parse_xml(create_file(tmp_path / "a.xml", "<a>" * 50 + "</a>" * 50))) == "a"


@pytest.mark.parametrize("depth", [51, 1000])
def test_parse_xml_rejects_nesting_beyond_the_limit(tmp_path, depth):
    with pytest.raises(CaffeError, match="nested more than 50 deep"):
        parse_xml(create_file(tmp_path / "a.xml", "<a>" * depth + "</a>" * depth))


def test_index_children_ignores_case_and_namespace_and_keeps_first_child(tmp_path):
    text = '<Object xmlns="urn:tool"><NAME>cat</NAME><name>dog</name></Object>'
    root = parse_xml(create_file(tmp_path / "a.xml", text))
    assert get_tag(root) == "object"
    assert get_text(index_children(root)["name"]) == "cat"
