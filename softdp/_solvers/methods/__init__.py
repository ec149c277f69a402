"""A method proposes the next values. It only has to be useful, since a criterion checks it."""
