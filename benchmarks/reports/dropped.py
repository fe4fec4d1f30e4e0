"""The candidates that are not cases, by reason. Each is a GitHub repository and thread numbers."""

DROPPED = {
    "no cause in the excerpt": {
        "jax-ml/jax": [475, 2505, 3335, 3443, 4780, 7069, 7205, 7440, 13600, 19595],
        "AI-Hypercomputer/maxtext": [614, 815],
        "brentyi/jaxlie": [10],
        "google/flax": [2246],
        "jaxleyverse/jaxley": [21],
        "patrick-kidger/diffrax": [280, 596, 701],
        "patrick-kidger/equinox": [523],
        "peernagy/LOBS5": [6],
        "pnkraemer/probdiffeq": [668],
        "RobertTLange/evosax": [55],
    },
    "the same cause as a case": {
        "jax-ml/jax": [347, 777, 3091, 8128, 8140, 8732, 12952, 20601, 29261, 33496],
        "deepmodeling/deepmd-kit": [4724],
        "eelregit/pmwd": [18],
        "google-deepmind/distrax": [216, 328],
        "google-deepmind/optax": [1755, 1769, 1784, 1785, 1789, 1790],
        "google/flax": [1527],
        "keras-team/keras": [18795],
        "patrick-kidger/diffrax": [143, 235, 290],
        "patrick-kidger/equinox": [314],
        "pyro-ppl/numpyro": [1874],
        "sail-sg/jax_xc": [28, 29],
        "thomaspinder/GPJax": [207],
    },
    "needs another library, or the reporter's data": {
        "jax-ml/jax": [22809],
        "patrick-kidger/diffrax": [368],
    },
    "does not reproduce": {"jax-ml/jax": [2517]},
}
