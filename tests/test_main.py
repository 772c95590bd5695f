from jax_keel import __main__, _native
from jax_keel.driver import disk_cache


def test_the_report_names_versions_target_and_cache_and_passes_its_self_test(capsys, monkeypatch):
    # The default device is the other tests' too.
    monkeypatch.setattr("jax_keel.enable", lambda: None)
    assert __main__.main() == 0
    report = capsys.readouterr().out
    assert "jaxlib 0." in report and "-bit vectors" in report and disk_cache.folder() in report
    assert _native.__file__ in report and "is not Keel" in report
    assert report.count(" ok\n") == 3


def test_a_failure_is_reported_and_the_other_lines_still_appear(capsys, monkeypatch):
    monkeypatch.setattr(__main__, "_on_device", lambda function, x: x[0])
    assert __main__.main() == 1
    report = capsys.readouterr().out
    assert "device     FAILED" in report and "sink       ok" in report
