from django.contrib.auth.views import LoginView, LogoutView
from django.urls import include, path

from calibration.views import accounts, downloads, raters, rounds, runs, studies

study = [
    path("", studies.study, name="study"),
    path("run/", runs.launch, name="launch"),
    path("judges/<int:judge_id>/run/", runs.launch, name="launch-judge"),
    path("judges/<int:judge_id>/resume/", runs.resume, name="resume"),
    path("runs/<int:run_id>/pause/", runs.pause, name="pause"),
    path("runs/<int:run_id>/cancel/", runs.cancel, name="cancel"),
    path("invite/", raters.invite, name="invite"),
    path("crowd/", raters.crowd_link, name="crowd-link"),
    path("rounds/", rounds.overview, name="rounds"),
    path("freeze/", rounds.freeze, name="freeze"),
    path("raters/", raters.table, name="raters"),
    path("raters/exclude/", raters.exclude, name="exclude"),
    path("raters/<int:rater_id>/revoke/", raters.revoke, name="revoke"),
    path("reports/", downloads.build_report, name="build-report"),
    path("reports/<int:report_id>.<slug:extension>", downloads.report, name="report"),
    path("export/", downloads.export, name="export"),
    path("unseal/", downloads.unseal, name="unseal"),
]

urlpatterns = [
    path("", include("annotate.urls")),
    path("", studies.studies, name="studies"),
    path("studies/<int:study_id>/", include(study)),
    path("sign-in/", LoginView.as_view(template_name="site/sign_in.html"), name="sign-in"),
    path("sign-out/", LogoutView.as_view(), name="sign-out"),
    path("welcome/<slug:token>/", accounts.welcome, name="welcome"),
]
