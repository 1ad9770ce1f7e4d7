"""The tables of the simulation suite, on replicates whose figures are known."""

from bench.causal_suite.tables import markdown


def test_ratios_are_paired_and_designs_set_aside_stand_apart(tmp_path):
    path = tmp_path / "saved.csv"
    path.write_text(
        "method,design,rows,replicate,point,error,se,warned\n"
        "default,linear,2000,0,0,1,1,0\n"
        "default,linear,2000,1,0,7,1,1\n"
        "econml,linear,2000,0,0,2,9,0\n"
        "released,linear,2000,1,0,9,4,0\n"
        "econml,linear,20000,0,0,2,9,0\n"
        "default,visits,2000,0,0,0.5,1,0\n"
    )
    tuning, aside = markdown(path).split("### The R-learner: designs set aside")
    assert tuning.strip().endswith(
        "| linear (additive) | 2,000 | 2 | 50% | 4.00 | 5.000 | 50% | 0.50 (1) | 0.25 (1) |"
    )
    assert aside.endswith("| visits | 2,000 | 1 | 100% | 0.50 | 0.500 | 0% |")
