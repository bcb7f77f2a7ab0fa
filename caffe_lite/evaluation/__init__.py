"""Average precision, proposal recall, anchor coverage and result files. None of it needs a net."""
