"""One model from task to logged run: fitting, scoring, logging, child runs and the run cache."""
