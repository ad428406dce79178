"""Tag keys of runs and model versions. They are part of the storage format: add keys, but never change one."""

FORMAT = "digitlab.format"
JOB = "digitlab.job"  # the job, or for a job's child: fold, member, trial, variant or refit
FAMILY = "digitlab.family"
DATASET = "digitlab.dataset"
IDENTITY = "digitlab.identity"
GROUPING = "digitlab.grouping"
NAME = "digitlab.name"  # the registered model requested with --name
LINEAGE = "digitlab.lineage"  # the registered model that the data belonged to when the run began
SPLIT = "digitlab.split."  # followed by a split's name; holds its hash
MODEL = "digitlab.model"
MANAGED = "digitlab.managed"  # on a logged model that digitlab created, which `clean` may therefore delete
VERSION = "digitlab.version"
EVIDENCE = "digitlab.evidence"  # measured, or inherited after a refit
METRIC = "digitlab.metric"  # the selection metric; on a champion, that of its registered model
MEMBERS = "digitlab.members"  # the runs that `baseline` fitted or that an ensemble includes, if at most 100
TRAINED = "digitlab.trained"  # the members that an ensemble trained, or their refits, if at most 100
PRETRAINED = "digitlab.pretrained"  # the names and licenses of the pretrained weights in the model
STUDY = "digitlab.study"
ADAPTED_TO = "digitlab.adapted_to"  # the split whose unlabeled images the model was self-trained on
ADAPTATION = "digitlab.adaptation"  # a hash of the model that was adapted, and of those images
SUBMITTED = "digitlab.submitted_model"
WARNINGS = "digitlab.doubts"  # one warning per line about the reliability of the scores
PRUNED = "digitlab.pruned"
FINGERPRINT = "digitlab.fingerprint"
PLAN_KEY = "digitlab.plan_key"  # a hash of the data, options, hardware and code that a plan was made for
MEASUREMENTS = "digitlab.measurements"  # the timings from which that plan was computed, as JSON
OWNER = "digitlab.owner"
HEARTBEAT = "digitlab.heartbeat"
ERROR = "digitlab.error"
ALIAS_HISTORY = "digitlab.ledger"
PROMOTION = "promotion."  # followed by outcome, reason, time or a metric of the comparison

RUN_NAME = "mlflow.runName"
PARENT = "mlflow.parentRunId"
DESCRIPTION = "mlflow.note.content"
REGISTERED_AS = "mlflow.modelVersions"  # on a logged model, where the UI looks for its versions
