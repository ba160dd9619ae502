"""Fine-tuning data: from files and data sets to records, and from records to mapped tokens."""
