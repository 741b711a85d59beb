"""Action selection, and the conversion of env steps to transitions. This package does not depend on the model class."""
