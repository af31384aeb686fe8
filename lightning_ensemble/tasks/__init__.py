"""Everything that depends on the kind of prediction problem. Other packages call a `Task`, and never test its type."""

from lightning_ensemble.tasks.base import IGNORED, Task, TaskType, create_task, get_task_class
from lightning_ensemble.tasks.multiclass import Binary, Multiclass
from lightning_ensemble.tasks.multilabel import Multilabel, infer_task

__all__ = [
    "IGNORED",
    "Binary",
    "Multiclass",
    "Multilabel",
    "Task",
    "TaskType",
    "create_task",
    "get_task_class",
    "infer_task",
]
