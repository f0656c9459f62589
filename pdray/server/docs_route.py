"""The page that shows the OpenAPI description."""

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

router = APIRouter()

# The page has the gateway's origin and is given keys, so a browser must run only these very bytes.
_SWAGGER = "https://cdn.jsdelivr.net/npm/swagger-ui-dist@5.36.0"
_PAGE = f"""<!doctype html>
<title>pdray</title>
<link rel="stylesheet" href="{_SWAGGER}/swagger-ui.css" crossorigin="anonymous"
      integrity="sha384-z/AtSaOHGn5MJ5auAHXUypohywlIWLBZo1jeGmhdpVIbCnFhxAH92cwdV41oyINc">
<div id="routes"></div>
<script src="{_SWAGGER}/swagger-ui-bundle.js" crossorigin="anonymous"
        integrity="sha384-fUpRgC19yPykTqzdrUbdAg8NTiu16NEKf9U12J+IJWCg8/1mEI8f2+PEIz60Wyd+"></script>
<script>SwaggerUIBundle({{url: "openapi.json", dom_id: "#routes", showExtensions: true}})</script>
"""


@router.get("/docs", include_in_schema=False)
async def docs() -> HTMLResponse:
    return HTMLResponse(_PAGE, headers={"X-Frame-Options": "DENY"})
