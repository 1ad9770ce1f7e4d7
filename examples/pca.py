"""PCA of handwritten digits with 40% of the pixels missing. Writes pca.png."""

import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_digits

from streamsvd.inference import PCA

images, digits = load_digits(return_X_y=True)
gaps = np.random.default_rng(0).random(images.shape) < 0.4
X = np.where(gaps, np.nan, images)

pca = PCA(n_components=20, random_state=0).fit(X)
for name, filled in (("each pixel's mean", pca.mean_), ("PCA", pca.impute(X))):
    print(
        f"RMSE of the gaps, filled by {name}: {np.sqrt(np.mean((filled - images)[gaps] ** 2)):.2f}"
    )

figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 4), layout="constrained")
pca.plot_explained_variance(left)
pca.plot_scores(X, digits, ax=right)
figure.savefig("pca.png", dpi=80)
