import pytest

from draftline_kernels import native


def test_every_width_can_be_tested_on_this_cpu(variant):
    assert {each.width for each in native.variants() if each.name.startswith("portable")} == {4, 8, 16}


def test_the_fastest_variant_is_the_default_and_a_variable_overrides_it(variant, monkeypatch):
    assert native.choose_variant() == native.variants()[0]
    monkeypatch.setenv("DRAFTLINE_KERNELS", variant.name)
    assert native.choose_variant() == variant


def test_an_unknown_variant_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("DRAFTLINE_KERNELS", "mmx")
    with pytest.raises(ValueError, match=r"'mmx'.*torch"):
        native.choose_variant()
