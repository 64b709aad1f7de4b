from ds_train.hooks.base import Hook


class Report(Hook):
    pass
