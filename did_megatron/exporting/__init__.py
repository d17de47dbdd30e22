"""`did export`: a model as a folder for the Hugging Face Hub, which transformers opens too."""
