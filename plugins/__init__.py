"""The built-in tasks and models. They use only what a third party's plugin can."""
