"""The app's own themes.

Every colour is an entry of the 256-colour palette, and none is blended from others, so that
macOS Terminal shows what a true-colour terminal does.
"""

from textual.theme import Theme


def _theme(
    name: str, *, dark: bool, greys: str, primary: str, secondary: str, accent: str, signals: str
) -> Theme:
    background, surface, panel, line, muted, foreground = greys.split()
    success, warning, error = signals.split()
    colours = {
        "primary": primary,
        "secondary": secondary,
        "accent": accent,
        "success": success,
        "warning": warning,
        "error": error,
    }
    variables = {f"text-{role}": colour for role, colour in colours.items()}
    for colour, uses in {
        foreground: "text block-cursor-foreground block-cursor-blurred-foreground",
        muted: "text-muted foreground-muted scrollbar-hover scrollbar-active",
        line: "border-blurred scrollbar input-selection-background screen-selection-background",
        panel: "block-cursor-background",
        surface: "block-cursor-blurred-background block-hover-background",
        background: "scrollbar-background scrollbar-background-hover scrollbar-background-active",
        accent: "footer-key-foreground",
    }.items():
        variables |= dict.fromkeys(uses.split(), colour)
    return Theme(
        name,
        primary,
        secondary,
        warning,
        error,
        success,
        accent,
        foreground,
        background,
        surface,
        panel,
        dark=dark,
        variables=variables,
    )


DARK = _theme(
    "mlxgpt-dark",
    dark=True,
    greys="#121212 #262626 #3a3a3a #4e4e4e #949494 #e4e4e4",
    primary="#5fafff",
    secondary="#af87ff",
    accent="#ffaf5f",
    signals="#5fd787 #ffd75f #ff5f87",
)
LIGHT = _theme(
    "mlxgpt-light",
    dark=False,
    greys="#ffffff #eeeeee #d0d0d0 #bcbcbc #626262 #1c1c1c",
    primary="#005fd7",
    secondary="#8700d7",
    accent="#d75f00",
    signals="#00875f #af8700 #d7005f",
)
