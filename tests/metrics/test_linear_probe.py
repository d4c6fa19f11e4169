import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from trajdist.cohort.target import TargetSpec
from trajdist.metrics.linear_probe import run_linear_probe
from trajdist.metrics.predictions import Predictions
from trajdist.registry import TASKS


def test_binary_probe_matches_scikit_learn_logistic_regression():
    generator = np.random.default_rng(0)
    features = generator.normal(5, [1, 10, 0.1, 0], (400, 4))
    labels = (features[:, :1] + generator.normal(size=(400, 1)) > 5.5).astype(np.float32)
    labels[:50] = np.nan
    data = Predictions(np.arange(400), labels, features)
    task = TASKS["binary"](TargetSpec("binary", ["0", "1"]))

    predictions = run_linear_probe(
        task, data.select_rows(np.arange(300)), data.select_rows(np.arange(300, 400))
    )

    reference = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, tol=1e-8))
    reference.fit(features[50:300], labels[50:300, 0])
    np.testing.assert_allclose(
        task.compute_calibrated_outputs(predictions.logits),
        reference.predict_proba(features[300:]),
        atol=1e-3,
    )
