"""What opens over a screen: questions, the pager, help and the file picker."""
