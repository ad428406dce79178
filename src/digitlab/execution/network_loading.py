"""Loads a logged model's networks as PyTorch modules."""

from torch import nn

from digitlab.config.base_options import NetworkOptions
from digitlab.errors import DigitlabError
from digitlab.execution.session import open_session
from digitlab.models.network_families import load_component
from digitlab.tracking.loading import load_model
from digitlab.tracking.models import read_components_with_recipes
from digitlab.tracking.registry import find_source_run_id


def load_model_networks(options: NetworkOptions, name: str) -> list[nn.Module]:
    with open_session(options) as session:
        model = load_model(session.store, name)
        components = read_components_with_recipes(
            session.store, model.uri, find_source_run_id(session.store, model.uri)
        )
        networks = [component for component in components if component.is_network]
        if not networks:
            raise DigitlabError(f"{model.uri} contains no neural network")
        return [load_component(component, len(model.classes), session.model_factory)[1] for component in networks]
