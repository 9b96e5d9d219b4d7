"""From what users pass to loaded plugins and models, and the records that identify them later."""
