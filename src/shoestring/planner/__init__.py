"""From the sizes of a model and the budgets of a machine to a Plan."""
