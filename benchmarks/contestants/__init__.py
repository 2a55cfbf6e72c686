"""The same jobs, written for each framework. A process imports only one of these modules."""
