"""How much fertiliser does a field need, given its rain? Generated data, a few seconds."""

import numpy as np
import pandas as pd

from streamsvd.causal import RLearner


def profit_from(dose, rain):
    return rain / 100 * (1 - np.exp(-dose / 80)) - dose / 80


rng, n = np.random.default_rng(0), 100_000
rain, soil = rng.uniform(400, 800, n), rng.lognormal(1, 0.5, n)
dose = rng.gamma(4, 20 + 4 * soil)  # farmers give more to good soil, which yields more anyway
profit = 2 * np.log(soil) + profit_from(dose, rain) + rng.normal(0, 0.5, n)
fields = pd.DataFrame({"rain": rain, "soil": soil, "dose": dose, "profit": profit})

model = RLearner(reference=50).fit(
    fields, outcome="profit", treatment="dose", modifiers=["rain"], confounders=["soil"]
)
print(model.summary())

weather = pd.DataFrame({"rain": [450, 600, 750]})
best = weather.join(model.best_dose(weather))
best["true_best"] = 80 * np.log(weather.rain / 100)
best["true_effect"] = profit_from(best.t, weather.rain) - profit_from(50, weather.rain)
print("\nThe best dose, and what it gains over 50:\n", best.round(2))

fields["climate"] = np.where(rain < 600, "dry", "wet")
print("\nThe average gain from 120:\n", model.average_effect(fields, 120, by="climate").round(3))
