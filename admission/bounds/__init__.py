"""Request + limits + model -> admitted or refused. Nothing here does I/O."""
