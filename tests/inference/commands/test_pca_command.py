import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from click.testing import CliRunner
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA as ReferencePCA
from sklearn.decomposition import TruncatedSVD

from streamsvd.cli import main
from streamsvd.inference import PCA


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    X = rng.normal(rng.normal(size=(60, 2)) @ rng.normal(size=(2, 30)), 0.1)
    X[rng.random(X.shape) < 0.4] = np.nan
    table = pd.DataFrame(X, index=pd.Index([f"{i:03}" for i in range(60)], name="user"))
    (tmp_path / "taken.csv").touch()
    table.add_prefix("x").assign(group=np.arange(60) % 2, note="text").to_csv("table.csv")

    def invoke(line, code=0):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    invoke.X = X
    return invoke


def test_pca_of_a_table(run, tmp_path):
    line = "pca table.csv -k 2 --id user --color group -o pc.parquet --loadings loadings.csv"
    assert "note" in run(f"{line} --plot pca.png")
    expected, scores = PCA(2).fit(run.X), pd.read_parquet("pc.parquet")
    assert scores.id[7] == "007" and (tmp_path / "pca.png").stat().st_size
    assert_allclose(scores[["pc_0", "pc_1"]], expected.transform(run.X))
    loadings = pd.read_csv("loadings.csv", index_col="feature")
    assert_allclose(loadings.loc["x4", ["pc_0", "pc_1"]], expected.components_[:, 4])


def test_pca_of_counts_in_columns(run):
    counts = np.random.default_rng(0).poisson(1.0, (20, 50))
    scipy.io.mmwrite("counts.mtx", sp.coo_array(counts))
    run("pca counts.mtx --transpose --row-sum 100 --log1p -k 0.3 -o pc.csv")
    expected = ReferencePCA(0.3).fit_transform(np.log1p(100 * counts / counts.sum(axis=0)).T)
    assert_allclose(pd.read_csv("pc.csv", index_col="id"), expected, atol=1e-6)


def test_variable_features_are_the_overdispersed_ones_and_are_clipped(run):
    rng = np.random.default_rng(0)
    rates = np.tile(rng.uniform(1, 3, 400), (300, 1))
    rates[:, :10] *= rng.gamma(0.3, 1 / 0.3, (300, 10))
    rates[:, -1] = 0
    counts = rng.poisson(rates)
    scipy.io.mmwrite("counts.mtx", sp.coo_array(counts))
    line = "pca counts.mtx --variable 10 --log1p --standardize --clip 2 --score"
    summary = run(f"{line} -o pc.csv --loadings loadings.csv")
    chosen = pd.read_csv("loadings.csv").feature
    assert len(chosen) == 10 and (chosen < 10).sum() >= 9
    assert "  ".join(map(str, chosen[:6])) in summary
    logs = np.log1p(counts[:, chosen])
    clipped = ((logs - logs.mean(axis=0)) / logs.std(axis=0)).clip(-2, 2)
    expected = ReferencePCA(2).fit_transform(clipped)
    assert_allclose(pd.read_csv("pc.csv", index_col="id"), expected, atol=1e-5)
    assert f"{PCA(2, standardize=True, clip=2).fit(logs).score(logs):.4g}"[:-1] in summary


def test_no_center_is_a_truncated_svd(run, tmp_path):
    np.save("words.npy", X := np.random.default_rng(0).poisson(1.0, (30, 12)).astype(float))
    run("pca words.npy --no-center -k 3 -o pc.csv --loadings loadings.csv --plot lsa.png")
    expected = TruncatedSVD(3, algorithm="arpack").fit_transform(X)
    assert_allclose(pd.read_csv("pc.csv", index_col="id"), expected, atol=1e-3)
    assert (tmp_path / "lsa.png").stat().st_size


def test_a_dry_run_writes_nothing(run, tmp_path):
    assert run("pca table.csv --dry-run -o out.zarr") and not (tmp_path / "out.zarr").exists()


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("pca table.csv -o taken.csv", 1, "--overwrite"),
        ("pca table.csv -o a.csv --loadings a.csv", 1, "same name"),
        ("pca table.csv --plot nowhere/a.png", 1, "folder"),
        ("pca table.csv --no-center --standardize", 2, "not go with --standardize"),
        ("pca table.csv --no-center -k 0.5", 2, "a share"),
        ("pca table.csv --id user --variable 3", 1, "negative mean"),
        ("pca table.csv --drop grup", 1, "group"),
    ],
)
def test_mistakes_get_a_message(run, line, code, message):
    assert message in run(line, code)


def test_pca_of_words(run):
    votes = np.random.default_rng(0).choice([0, 1, np.nan], (60, 5), p=[0.45, 0.45, 0.1])
    words = pd.DataFrame(votes).add_prefix("v").replace({0: "n", 1: "y"}).assign(party="a")
    words.to_csv("votes.csv", index=False)
    run("pca votes.csv --recode y=1,n=0 --drop party -o scores.csv")
    scores = pd.read_csv("scores.csv", index_col="id")
    assert_allclose(scores, PCA(2).fit_transform(votes), atol=1e-8)


def test_lists_may_be_given_in_several_flags_and_words_alone_get_advice(run):
    run("pca table.csv --drop user,group --drop x0 --loadings l.csv")
    assert pd.read_csv("l.csv").feature.tolist() == [f"x{at}" for at in range(1, 30)]
    pd.DataFrame({"a": list("ynyy"), "b": list("nnyn")}).to_csv("votes.csv", index=False)
    assert "--recode" in run("pca votes.csv", code=1)
    assert "4 samples x 2 features" in run("pca votes.csv --recode y=1 --recode n=0")
    assert "whole number" in run("pca table.csv -k 2.5", code=2)
