import json

from count_results import count_phase, failures, skip_reasons


def test_cases_come_from_the_xml_files(tmp_path):
    xml = tmp_path / "a b.xml"
    xml.write_text(
        "<testsuite><testcase/><testcase/>"
        "<testcase classname='A' name='b'><failure>1 is not 2</failure></testcase>"
        "<testcase classname='A' name='c'><error/></testcase><testcase status='notrun'/>"
        "<testcase><skipped message='a.cc:1&#x0A;no GPU&#x0A;'/></testcase></testsuite>"
    )
    result = {"testResult": {"testActionOutput": [{"name": "test.xml", "uri": xml.as_uri()}]}}
    events = tmp_path / "phases/tests"
    events.parent.mkdir()
    events.write_text(f"{{}}\n{json.dumps(result)}\n")
    assert count_phase(events, True) == {"passed": 2, "failed": 2, "skipped": 2}
    assert skip_reasons(events.parent) == {"no GPU": 1}
    assert list(failures(events)) == ["A.b: 1 is not 2", "A.c: "]


def test_phase_that_fails_without_cases_counts(tmp_path):
    assert count_phase(tmp_path / "absent", True) == {"failed": 1}
