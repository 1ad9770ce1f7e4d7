"""Is a marker measured early a good surrogate for the outcome? Generated data, a few seconds."""

import numpy as np
import pandas as pd

from streamsvd.causal import GaussianCopula, LocalPCE

rng, n = np.random.default_rng(0), 20_000
age, site = rng.normal(50, 10, n), rng.choice(["north", "south"], n)
treated = rng.random(n) < 1 / (1 + np.exp((50 - age) / 15))
marker = 400 - 2 * age + 30 * treated + rng.normal(0, 40, n)
# The treatment acts only through the marker: each unit of it adds 0.5 to the outcome.
outcome = 0.5 * marker - age + 10 * (site == "south") + rng.normal(0, 20, n)
trial = pd.DataFrame(
    {"age": age, "site": site, "treated": treated, "marker": marker, "outcome": outcome}
)

# The data cannot tell how a person's two potential markers are related, so try several answers.
model = LocalPCE([GaussianCopula(0.0), GaussianCopula(0.5)], bandwidth="pointwise").fit(
    trial,
    outcome="outcome",
    treatment="treated",
    intermediate="marker",
    covariates=["age", "site"],
    strata=[(280, 280), (320, 320), (340, 300), (360, 300)],
)
print(model.summary())
print("\nThe true effects are 0, 0, 20 and 30: none where the marker would not move.")
