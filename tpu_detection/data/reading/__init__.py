"""What all readers share: finding files, parsing them and checking the labels."""
