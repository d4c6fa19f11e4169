"""Reading CSV, Excel, Parquet and DICOM sources as tables of text."""
