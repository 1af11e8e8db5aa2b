"""Claude through Bedrock's InvokeModel. It can be read, but not sent."""
