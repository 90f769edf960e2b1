from tests.workflow.conftest import close_figures  # noqa: F401
