"""The old location of `SET_UP`. Import it from `collectives.runtime.tracing`."""

from collectives.runtime.tracing import SET_UP as SET_UP
