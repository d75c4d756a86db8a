"""Running a trained model: generation, extension methods and scoring."""
