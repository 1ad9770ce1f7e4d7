"""As `recommend_public`, on data that was first tried after the defaults had been chosen.

These are ratings of Amazon products (McAuley and others), in the subsets that the Cornac library
publishes in its repository PreferredAI/static-data. Copy the three folders of `FILES` from there
into the folder of public data. Every held-out rating counts as a pick.
"""

from bench.jobs.recommend_public import TEXT, contenders, tune
from bench.jobs.recommend_public import prepare as prepare

TITLE = "Top-10 lists on public data that was set aside, a fifth of the entries held out"
FILES = {
    "amazon-clothing": ("amazon-clothing/rating.txt", TEXT),
    "amazon-music": ("amazon-music/rating.txt", {"header": None}),
    "amazon-office": ("amazon-office/rating.txt", TEXT),
}
# Factors, regularization and alpha.
TUNED = {
    "amazon-clothing": (64, 25, 52.5),
    "amazon-music": (256, 40, 12.8),
    "amazon-office": (256, 40, 12.8),
}
CONTENDERS = contenders(FILES, TUNED)

if __name__ == "__main__":
    for data_set, file in FILES.items():
        print(data_set, tune(data_set, file), flush=True)
