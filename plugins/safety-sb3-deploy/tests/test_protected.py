"""What `protect` returns goes to C as it is."""

import pytest

import safety_sb3 as s3
from safety_sb3_deploy import compiler, export_c, load_c
from tests.protection.test_protect import QUICK, Parking, eager, played


@pytest.mark.skipif(compiler.find() is None, reason="needs a C compiler")
def test_one_call_exports_and_certifies_it(tmp_path):
    shield = s3.protect(Parking(), eager, budget=300_000, **QUICK)
    certificate = export_c(shield, tmp_path, env=Parking(), nominal=eager)
    assert (certificate.epsilon, certificate.start_level) == (0.1, shield.certificate.start_level)
    in_c = load_c(tmp_path, shield.model, certificate=certificate)
    assert played(Parking(100), eager, in_c) == pytest.approx(played(Parking(100), eager, shield), rel=0.01)
